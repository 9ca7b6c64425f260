# For KubeRay. UNTESTED: it has not been applied to a Kubernetes cluster.
# IMAGE is rayproject/ray:2.61.0-py311-gpu with table2graph[s3] installed. The secret s3-keys holds the AWS_* variables.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: table2graph
spec:
  entrypoint: >-
    t2g train s3://BUCKET/dataset --out s3://BUCKET/run
    --launcher ray --address auto --nodes 2 --workers 4 --cpus-per-worker 4 --device gpu
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          containers:
            - name: head
              image: IMAGE
              envFrom: [{secretRef: {name: s3-keys}}]
              resources:
                limits: {cpu: 2, memory: 8Gi}
    workerGroupSpecs:
      - groupName: gpus
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: IMAGE
                resources:
                  limits: {cpu: 16, memory: 64Gi, nvidia.com/gpu: 4}
