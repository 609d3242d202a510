# A predictor on Ray Serve, for KubeRay 1.6 or newer. Its Service is multiswag-serve-svc, port 8000.
# Fill in the image (twice), and create the Secret: see README.md.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: multiswag
spec:
  serveConfigV2: |
    http_options:
      host: 0.0.0.0
      port: 8000
    # An access log would repeat whatever a client puts in a URL.
    logging_config:
      enable_access_log: false
    applications:
      - name: multiswag
        route_prefix: /
        import_path: orchestrator.distributed.serving:build
        # Also: abstain, trust_code, max_body_mb and max_queue. `open: true` needs no token.
        args:
          model: /model
        deployments:
          - name: predictor
            num_replicas: 2
            ray_actor_options:
              num_cpus: 1
  rayClusterConfig:
    rayVersion: "2.61.0"
    # Ray's own token, which KubeRay makes. The service's is in the Secret.
    authOptions:
      mode: token

    headGroupSpec:
      # Ray places no replica on a node with no resources.
      rayStartParams:
        num-cpus: "0"
      template:
        metadata:
          labels: {multiswag: service}
        spec:
          securityContext:
            runAsNonRoot: true
          containers:
            - name: head
              image: registry.example.com/multiswag-model:1
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                requests: {cpu: "1", memory: 4Gi}
                limits: {cpu: "1", memory: 4Gi}

    workerGroupSpecs:
      - groupName: replicas
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        # One CPU is for a replica, and the other for Ray's proxy.
        rayStartParams:
          num-cpus: "1"
        template:
          metadata:
            labels: {multiswag: service}
          spec:
            terminationGracePeriodSeconds: 150
            securityContext:
              runAsNonRoot: true
            containers:
              - name: worker
                image: registry.example.com/multiswag-model:1
                env:
                  - name: MULTISWAG_TOKEN
                    valueFrom:
                      secretKeyRef: {name: multiswag-token, key: token}
                resources:
                  requests: {cpu: "2", memory: 4Gi}
                  limits: {cpu: "2", memory: 4Gi}
---
# Only the cluster's own pods need Ray's other ports.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: multiswag-service
spec:
  podSelector:
    matchLabels: {multiswag: service}
  ingress:
    - from:
        - podSelector:
            matchLabels: {multiswag: service}
    # The service and KubeRay's way in. Each checks its token.
    - ports: [{port: 8000}, {port: 8265}]
