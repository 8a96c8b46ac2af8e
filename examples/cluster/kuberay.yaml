# A RayCluster for warptune, for KubeRay 1.6 or later. Build an image with a C compiler and
# `pip install ".[cuda]" "ray[default]==2.61.0"`: KubeRay's health probes ask servers that plain Ray lacks.
# Name it below, make the volume claim, and then:
#
#   kubectl apply -f kuberay.yaml
#   kubectl exec -it HEAD_POD -- warptune tune gemm --address auto --device cuda --ranks 4 --wait 20m --db /results/perfdb
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: warptune
spec:
  rayVersion: "2.61.0" # the image's
  authOptions: { mode: token } # KubeRay makes the token, and gives it to every pod
  enableInTreeAutoscaling: true
  headGroupSpec:
    rayStartParams:
      num-cpus: "0" # the head runs only the driver
    template:
      spec:
        containers:
          - name: head
            image: &image warptune:0.2.0
            env: &environment
              - { name: RAY_USAGE_STATS_ENABLED, value: "0" }
              - { name: RAY_worker_niceness, value: "0" }
            resources:
              limits: { cpu: 4, memory: 8Gi }
            volumeMounts:
              - { name: results, mountPath: /results }
        volumes:
          - name: results
            persistentVolumeClaim: { claimName: warptune-results }
  workerGroupSpecs:
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 4
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: worker
              image: *image
              env: *environment
              resources:
                limits: { cpu: 16, memory: 64Gi, nvidia.com/gpu: 1 }
    - groupName: compile
      replicas: 2
      minReplicas: 2
      maxReplicas: 2
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: worker
              image: *image
              env: *environment
              resources:
                limits: { cpu: 32, memory: 32Gi }
