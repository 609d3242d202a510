#!/bin/sh
# Waits for EC2's two-minute notice that this spot instance will end, and then has Ray drain the
# node, so that its members checkpoint. Ray does not look for the notice itself.
metadata=${AWS_EC2_METADATA_SERVICE_ENDPOINT:-http://169.254.169.254}

ask() {
    wget --quiet --no-proxy --tries=1 --timeout=5 --output-document=- "$@"
}

until
    token=$(ask --method=PUT --header="X-aws-ec2-metadata-token-ttl-seconds: 60" \
        "${metadata%/}/latest/api/token") &&
        ask --header="X-aws-ec2-metadata-token: $token" \
            "${metadata%/}/latest/meta-data/spot/instance-action"
do
    sleep 5
done

exec ray drain-node --reason=DRAIN_NODE_REASON_PREEMPTION --deadline-remaining-seconds=100 \
    --reason-message="the spot instance will end"
