"""`prepare-resume`: weights, optimizer and scheduler, in the form that training continues from."""
