# For Ray's cluster launcher, on AWS. UNTESTED: it matches Ray's schema, but no cluster has been started from it.
# From the clone's root, after replacing the names in capitals:
#   ray up docs/examples/ray-cluster.yaml
#   ray exec docs/examples/ray-cluster.yaml 't2g train s3://BUCKET/dataset --out s3://BUCKET/run \
#       --launcher ray --address auto --nodes 2 --workers 4 --cpus-per-worker 8'
cluster_name: table2graph
max_workers: 2
provider:
  type: aws
  region: us-west-2
auth:
  ssh_user: ubuntu
docker:
  image: rayproject/ray:2.61.0-py311-gpu
  container_name: ray
head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.xlarge
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}
  gpus:
    min_workers: 0
    max_workers: 2
    resources: {}
    node_config:
      InstanceType: g5.12xlarge
      BlockDeviceMappings: *disk
      InstanceMarketOptions: {MarketType: spot}
      # Ray gives only the head a role that can reach S3.
      IamInstanceProfile: {Name: A_PROFILE_THAT_CAN_READ_AND_WRITE_THE_BUCKET}
file_mounts:
  /home/ray/table2graph: .
rsync_exclude: ["**/.git", "**/.venv"]
setup_commands:
  - pip install '/home/ray/table2graph[s3]'
