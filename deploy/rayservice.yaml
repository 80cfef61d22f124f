# DeepSeek-R1 at TP=8 with expert parallelism, on one node of eight 141 GB GPUs.
# This has never been run: see docs/guide/deployment.md.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: samebits-r1
spec:
  upgradeStrategy:
    type: None # the default starts a second cluster, which would wait for eight more GPUs
  serveConfigV2: |
    http_options:
      host: 0.0.0.0
      port: 8000
    applications:
      - name: samebits
        import_path: samebits.deploy.serve:build_app
        args:
          model: deepseek-ai/DeepSeek-R1
          device: cuda # so that it waits for the GPUs, and never falls back to CPUs
          tensor_parallel_size: 8
          enable_expert_parallel: true
          max_model_len: 32768
          drain_timeout: 120
        deployments:
          - name: samebits
            ray_actor_options: {num_cpus: 1} # the head has none, so the front runs beside the weights
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
        disable-usage-stats: "true"
      template:
        spec:
          terminationGracePeriodSeconds: 150 # the head's proxy carries open requests too
          containers:
            - name: ray
              image: samebits:latest # replace with the image in your registry
              env:
                - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "140"}
              resources:
                limits: {cpu: "4", memory: 16Gi}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
    workerGroupSpecs:
      - groupName: gpus
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        rayStartParams: {}
        template:
          spec:
            terminationGracePeriodSeconds: 150 # above Ray's limit below
            securityContext:
              fsGroup: 1000
              fsGroupChangePolicy: OnRootMismatch
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray
                image: samebits:latest # the same
                env:
                  # Above drain_timeout. By default, Ray stops a deleted pod's processes after 30 s.
                  - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "140"}
                  - name: VLLM_API_KEY
                    valueFrom:
                      secretKeyRef: {name: samebits, key: api-key}
                resources:
                  limits: {cpu: "64", memory: 512Gi, nvidia.com/gpu: "8"}
                volumeMounts:
                  - {name: cache, mountPath: /home/samebits/.cache}
                  - {name: shared-memory, mountPath: /dev/shm}
            volumes:
              - name: cache
                persistentVolumeClaim: {claimName: samebits-cache}
              - name: shared-memory
                emptyDir: {medium: Memory, sizeLimit: 64Gi}
