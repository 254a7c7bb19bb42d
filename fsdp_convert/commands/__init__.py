"""One file for each verb, and `produce`, in which every verb that writes ends."""
