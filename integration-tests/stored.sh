# What `store-fixtures` and `upgrades` share: a pool or a cluster that python/stored.py can reach.

source "$(dirname "$0")/common.sh"
fixtures=$root/integration-tests/tests/fixtures
trial=$root/packaging/trial-cluster
cd "$work"
# PostgreSQL may run as another user.
chmod a+x .
trap 'status=$?; [[ ! -d cluster/run ]] || "$trial" stop cluster; (exit $status) && clean_up || clean_up' EXIT

unset "${!AWS_@}" {http,https,all}_proxy {HTTP,HTTPS,ALL}_PROXY
export HOME=$work CHUNKSERVER=$binary PYTHONDONTWRITEBYTECODE=1
export AWS_EC2_METADATA_DISABLED=true AWS_DEFAULT_REGION=us-east-1

stored() { "$python" "$root/integration-tests/python/stored.py" "$@"; }

serve_pool() {
    (umask 077 && "$binary" s3-key --role admin >keys.toml)
    start --s3-listen 127.0.0.1:0 --s3-keys-file keys.toml
    AWS_ACCESS_KEY_ID=$(sed -n 's/^access_key = "\(.*\)"/\1/p' keys.toml)
    AWS_SECRET_ACCESS_KEY=$(sed -n 's/^secret_key = "\(.*\)"/\1/p' keys.toml)
    export AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY AWS_ENDPOINT_URL=$s3 CHUNKSERVER_URL=http://$address
}

# start_cluster [GATEWAYS]
# The catalog of a fixture holds the nodes' ports, so those must never change.
start_cluster() {
    "$trial" start cluster data=2 parity=1 nodes=3 gateways="${1-1}" port=17700 >/dev/null
    source cluster/env
}
