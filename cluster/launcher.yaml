# A Ray cluster on AWS, for `ray up`: a CPU head, and GPU workers while there is work for them.
# Fill in the region, the image, and twice the AMI and aws.yaml's security group: see README.md.
cluster_name: multiswag
max_workers: 4
idle_timeout_minutes: 5

# `ray up` copies your token to the nodes, and makes ~/.ray/auth_token if you have none.
auth_mode: token

provider:
  type: aws
  region: us-east-1
  # Terminate idle workers: a stopped one still pays for its disk.
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: registry.example.com/multiswag:ray2.61.0
  container_name: multiswag
  # The launcher sizes /dev/shm itself, to fit the object store.
  run_options: ["--ulimit nofile=65536:65536"]
  worker_run_options: ["--gpus all"]

head_node_type: head
available_node_types:
  head:
    # Ray places nothing on a node with no resources, which leaves this one to the driver.
    resources: {CPU: 0}
    node_config:
      # Without this role and the group, Ray makes its own: all of EC2 and S3, and SSH from anywhere.
      IamInstanceProfile: {Name: multiswag-head}
      InstanceType: m6i.xlarge
      ImageId: ami-YOUR-IMAGE
      SecurityGroupIds: [sg-YOUR-GROUP]
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3}
  gpu:
    min_workers: 0
    max_workers: 4
    # Filled in from the instance type.
    resources: {}
    node_config:
      IamInstanceProfile: {Name: multiswag-worker}
      InstanceType: g5.xlarge
      # For spot instances. Your account then needs the role AWSServiceRoleForEC2Spot.
      # InstanceMarketOptions: {MarketType: spot}
      ImageId: ami-YOUR-IMAGE
      SecurityGroupIds: [sg-YOUR-GROUP]
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3}

# The image has everything. Left out, these would default to commands that install packages.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

# These run inside the container, where `ray stop` lets a second `ray up` restart the node.
head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --metrics-export-port=8080 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --metrics-export-port=8080
  - setsid --fork sh /opt/multiswag/cluster/watch_spot.sh </dev/null >/tmp/watch_spot.log 2>&1
