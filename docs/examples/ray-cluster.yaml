# For Ray's cluster launcher, on AWS. UNTESTED: it matches Ray's schema, but no cluster has been started from it.
#
# Replace the names in capitals:
#   AMI             an Ubuntu image in your region with Docker, NVIDIA's container toolkit and driver 580 or later, such
#                   as a current Deep Learning Base AMI. Ray's default is an Ubuntu 18.04 image, too old for torch.
#   WORKER_PROFILE  an instance profile whose role can read and write the bucket.
#   HEAD_PROFILE    one whose role can also start EC2 instances, and has iam:PassRole on the workers' role. The role
#                   that Ray makes by default lacks that, so it cannot start these workers.
#
# Then, from the clone's root. `ray up` returns once the head is up, and the doctor waits for the workers to install:
#   ray up docs/examples/ray-cluster.yaml
#   JOB='--launcher ray --address auto --nodes 2 --gpus 4 --cpus-per-worker 8 --wait-minutes 40'
#   ray exec docs/examples/ray-cluster.yaml "t2g doctor --out s3://BUCKET $JOB"
#   ray exec docs/examples/ray-cluster.yaml "t2g train s3://BUCKET/dataset --out s3://BUCKET/run $JOB"
#   ray down docs/examples/ray-cluster.yaml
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
      ImageId: AMI
      IamInstanceProfile: {Name: HEAD_PROFILE}
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}
  gpus:
    # The workers stay, and are paid for, until `ray down`.
    min_workers: 2
    max_workers: 2
    resources: {CPU: 48, GPU: 4}
    node_config:
      InstanceType: g5.12xlarge
      ImageId: AMI
      IamInstanceProfile: {Name: WORKER_PROFILE}
      BlockDeviceMappings: *disk
file_mounts:
  /home/ray/table2graph: .
rsync_exclude: ["**/.git", "**/.venv"]
setup_commands:
  - pip install '/home/ray/table2graph[s3]'
