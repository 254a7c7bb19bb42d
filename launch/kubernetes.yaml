# Convert on Kubernetes, with one pod for each node and the checkpoint on a shared volume.
#
#   kubectl apply -f launch/kubernetes.yaml
#
# Set the image (launch/Dockerfile builds one), the claim and `args`.
# For another number of pods, change `completions`, `parallelism` and `--nnodes` together.
apiVersion: v1
kind: Service
metadata:
  name: fsdp-convert
spec:
  clusterIP: None # gives each pod a DNS name, by which the others find pod 0
  publishNotReadyAddresses: true
  selector:
    job-name: fsdp-convert
---
apiVersion: batch/v1
kind: Job
metadata:
  name: fsdp-convert
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0 # one pod cannot rejoin a group that has failed
  template:
    spec:
      subdomain: fsdp-convert
      restartPolicy: Never
      containers:
        - name: convert
          image: fsdp-convert
          command:
            - torchrun
            - --nnodes=2
            - --nproc-per-node=1
            - --node-rank=$(NODE_RANK)
            - --master-addr=fsdp-convert-0.fsdp-convert
            - --master-port=29500
            - -m
            - fsdp_convert
          args:
            - /data/run/checkpoint-500
            - --base
            - EleutherAI/pythia-2.8b
            - --output
            - /data/hf-checkpoint-500
          env:
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: HF_HOME
              value: /data/huggingface
            - name: HF_TOKEN # for a gated base, or --push-to-hub
              valueFrom:
                secretKeyRef:
                  name: huggingface
                  key: token
                  optional: true
          resources:
            requests:
              cpu: "8"
              memory: 32Gi
            limits:
              memory: 32Gi
              # nvidia.com/gpu: 1  # runs the forward check on a GPU
          volumeMounts:
            - name: data
              mountPath: /data
      volumes:
        - name: data
          persistentVolumeClaim:
            claimName: training-runs # ReadWriteMany, since the pods share it
