# One run on a Ray cluster of its own, for KubeRay 1.6 or newer.
# Fill in the image (twice) and the bucket, and create the Secrets: see README.md.
apiVersion: v1
kind: ConfigMap
metadata:
  name: multiswag-experiment
data:
  experiment.toml: |
    [data]
    source = "cifar10"

    [model]
    name = "preresnet20"

    [train]
    epochs = 100

    [swag]
    epochs = 30

    [ensemble]
    members = 4

    [resources]
    gpus_per_member = 1  # Explicit, since the cluster has no GPU until one is asked for.
    wait_minutes = 20    # A new node must boot and pull the image.
  # KubeRay retries a job that fails with any status, but not one that is stopped. Status 2 is a
  # bad setting, which a new cluster would refuse too.
  job.sh: |
    export MULTISWAG_AWAIT_STORE=1  # A retry may start while the store is away.
    multiswag "$@"
    status=$?
    if [ $status = 2 ]; then
        echo "A retry cannot help, so the job stops"
        ray job stop multiswag
    fi
    exit $status
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: multiswag
spec:
  entrypoint: >-
    sh /etc/multiswag/job.sh run /etc/multiswag/experiment.toml
    --out s3://YOUR-BUCKET/runs/first
    --address auto
  jobId: multiswag  # job.sh names it.
  # A retry runs the same command on a new cluster, and so resumes from the run folder.
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  rayClusterSpec:
    rayVersion: "2.61.0"
    # KubeRay makes a random token and gives it to every container that needs it.
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 120

    headGroupSpec:
      # Ray places nothing on a node with no resources, which leaves this one to the driver.
      rayStartParams:
        num-cpus: "0"
        num-gpus: "0"
      template:
        metadata:
          labels: {multiswag: job}
        spec:
          restartPolicy: Never
          securityContext:
            runAsNonRoot: true
          containers:
            - name: head
              image: registry.example.com/multiswag:ray2.61.0
              env:
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                - {name: RAY_USAGE_STATS_REPORT_URL, value: disabled}
              envFrom:
                - secretRef:
                    name: multiswag-s3
              resources:
                requests: {cpu: "2", memory: 12Gi}
                limits: {cpu: "2", memory: 12Gi}
              volumeMounts:
                - {name: experiment, mountPath: /etc/multiswag, readOnly: true}
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - name: experiment
              configMap:
                name: multiswag-experiment
            # Ray's object store takes 30% of the memory limit.
            - name: shm
              emptyDir: {medium: Memory, sizeLimit: 4Gi}

    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          metadata:
            labels: {multiswag: job}
          spec:
            restartPolicy: Never
            terminationGracePeriodSeconds: 120
            securityContext:
              runAsNonRoot: true
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: registry.example.com/multiswag:ray2.61.0
                # When its pod is deleted, Ray drains the node this long, and members checkpoint.
                env:
                  - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "100"}
                # These keys need only what WorkerRole has in aws.yaml.
                envFrom:
                  - secretRef:
                      name: multiswag-s3-workers
                resources:
                  requests: {cpu: "3", memory: 12Gi, nvidia.com/gpu: "1"}
                  limits: {cpu: "3", memory: 12Gi, nvidia.com/gpu: "1"}
                volumeMounts:
                  - {name: shm, mountPath: /dev/shm}
            volumes:
              - name: shm
                emptyDir: {medium: Memory, sizeLimit: 4Gi}
---
# PyTorch's ports have no token, so only the job's own pods may reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: multiswag-job
spec:
  podSelector:
    matchLabels: {multiswag: job}
  ingress:
    - from:
        - podSelector:
            matchLabels: {multiswag: job}
    # KubeRay's way in, which checks Ray's token.
    - ports: [{port: 8265}]
    # Ray's metrics, for the namespace that your Prometheus is in.
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports: [{port: 8080}]
