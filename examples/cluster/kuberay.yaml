# A RayCluster for warptune. Build an image with `pip install ".[cuda]"` and a C compiler, name it below, and then:
#
#   kubectl create secret generic warptune-token --from-literal=token="$(openssl rand -hex 32)"
#   kubectl apply -f kuberay.yaml
#   kubectl exec -it HEAD_POD -- warptune tune gemm --address auto --db /results/perfdb --detach
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: warptune
spec:
  headGroupSpec:
    rayStartParams:
      num-cpus: "0" # the head runs only the driver
    template:
      spec:
        containers:
          - name: head
            image: &image warptune:0.1.0
            env: &environment
              - { name: RAY_AUTH_MODE, value: token }
              - name: RAY_AUTH_TOKEN
                valueFrom: { secretKeyRef: { name: warptune-token, key: token } }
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
      replicas: 4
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
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: worker
              image: *image
              env: *environment
              resources:
                limits: { cpu: 32, memory: 32Gi }
