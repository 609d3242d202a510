# The security group and the roles that launcher.yaml names, for CloudFormation: see README.md.
AWSTemplateFormatVersion: "2010-09-09"

Parameters:
  Vpc:
    Type: AWS::EC2::VPC::Id
  SshFrom:
    Type: String
    Description: The addresses that may reach port 22, such as 203.0.113.7/32. At most a /16.
    AllowedPattern: '(\d{1,3}\.){3}\d{1,3}/(1[6-9]|2\d|3[0-2])'
  Bucket:
    Type: String
    Description: The nodes may read this bucket, and write under runs/ in it.
  ClusterName:
    Type: String
    Description: The cluster_name of launcher.yaml.
    Default: multiswag

Resources:
  Nodes:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupDescription: The nodes of a multiswag cluster
      VpcId: {Ref: Vpc}
      SecurityGroupIngress:
        - {IpProtocol: tcp, FromPort: 22, ToPort: 22, CidrIp: {Ref: SshFrom}}
  BetweenNodes:
    Type: AWS::EC2::SecurityGroupIngress
    Properties:
      GroupId: {Ref: Nodes}
      SourceSecurityGroupId: {Ref: Nodes}
      IpProtocol: tcp
      FromPort: 0
      ToPort: 65535

  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: "sts:AssumeRole"}
      Policies:
        - PolicyName: multiswag-head
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Sid: SeeInstances
                Effect: Allow
                Action: ["ec2:DescribeInstances", "ec2:DescribeInstanceTypes"]
                Resource: "*"
              - Sid: StartThisClustersWorkers
                Effect: Allow
                Action: ["ec2:RunInstances"]
                Resource: {"Fn::Sub": "arn:aws:ec2:${AWS::Region}:${AWS::AccountId}:instance/*"}
                Condition:
                  StringEquals: {"aws:RequestTag/ray-cluster-name": {Ref: ClusterName}}
              - Sid: GiveThemTheirParts
                Effect: Allow
                Action: ["ec2:RunInstances"]
                Resource:
                  - "Fn::Sub": "arn:aws:ec2:${AWS::Region}:${AWS::AccountId}:security-group/${Nodes}"
                  - "Fn::Sub": "arn:aws:ec2:${AWS::Region}::image/*"
                  - "Fn::Sub": "arn:aws:ec2:${AWS::Region}:*:subnet/*"
                  - "Fn::Sub": "arn:aws:ec2:${AWS::Region}:${AWS::AccountId}:key-pair/*"
                  - "Fn::Sub": "arn:aws:ec2:${AWS::Region}:${AWS::AccountId}:network-interface/*"
                  - "Fn::Sub": "arn:aws:ec2:${AWS::Region}:${AWS::AccountId}:volume/*"
              - Sid: TagThemAsTheyStart
                Effect: Allow
                Action: ["ec2:CreateTags"]
                Resource: {"Fn::Sub": "arn:aws:ec2:${AWS::Region}:${AWS::AccountId}:instance/*"}
                Condition:
                  StringEquals: {"ec2:CreateAction": RunInstances}
              - Sid: TagAndEndThisClustersNodes
                Effect: Allow
                Action: ["ec2:CreateTags", "ec2:TerminateInstances"]
                Resource: {"Fn::Sub": "arn:aws:ec2:${AWS::Region}:${AWS::AccountId}:instance/*"}
                Condition:
                  StringEquals: {"aws:ResourceTag/ray-cluster-name": {Ref: ClusterName}}
              - Sid: GiveThemTheirRoleAndNoOther
                Effect: Allow
                Action: ["iam:PassRole"]
                Resource: {"Fn::GetAtt": [WorkerRole, Arn]}
                Condition:
                  StringEquals: {"iam:PassedToService": ec2.amazonaws.com}
              - Sid: ReadTheBucket
                Effect: Allow
                Action: ["s3:ListBucket", "s3:GetObject"]
                Resource:
                  - "Fn::Sub": "arn:aws:s3:::${Bucket}"
                  - "Fn::Sub": "arn:aws:s3:::${Bucket}/*"
              - Sid: WriteRuns
                Effect: Allow
                Action: ["s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"]
                Resource: {"Fn::Sub": "arn:aws:s3:::${Bucket}/runs/*"}
  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      InstanceProfileName: {"Fn::Sub": "${ClusterName}-head"}
      Roles: [{Ref: HeadRole}]

  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: "sts:AssumeRole"}
      Policies:
        - PolicyName: multiswag-worker
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Sid: ReadTheBucket
                Effect: Allow
                Action: ["s3:ListBucket", "s3:GetObject"]
                Resource:
                  - "Fn::Sub": "arn:aws:s3:::${Bucket}"
                  - "Fn::Sub": "arn:aws:s3:::${Bucket}/*"
              # Only the driver moves and deletes files.
              - Sid: AddToRuns
                Effect: Allow
                Action: ["s3:PutObject", "s3:AbortMultipartUpload"]
                Resource: {"Fn::Sub": "arn:aws:s3:::${Bucket}/runs/*"}
  WorkerProfile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      InstanceProfileName: {"Fn::Sub": "${ClusterName}-worker"}
      Roles: [{Ref: WorkerRole}]

Outputs:
  SecurityGroup:
    Value: {Ref: Nodes}
