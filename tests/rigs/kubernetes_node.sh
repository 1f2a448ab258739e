# shellcheck shell=bash disable=SC2154
# The control plane and the one machine of kubernetes.py, which gives it new namespaces and a folder with its files.
# Prints a line when it is ready, and ends with all that it started when its input does.
set -eu
exec 3>&1 >node.log 2>&1

retry() {
  local deadline=$((SECONDS + 200))
  until "$@"; do ((SECONDS < deadline)) && sleep 0.3 || exit 1; done
}

daemon() { "$@" >"$1.log" 2>&1 </dev/null 3>&- & }

hostname machine
for address in "$NODE_ADDRESS" "$API_ADDRESS"; do ip address replace "$address/32" dev lo; done
mount -t sysfs sysfs /sys
for folder in /run /var/lib /var/log /sys/fs/cgroup; do mount -t tmpfs tmpfs "$folder"; done
cut -d: -f2 /proc/self/cgroup | grep . | while read -r controllers; do
  mkdir "/sys/fs/cgroup/${controllers#name=}"
  mount -t cgroup -o "${controllers/#name=/none,name=}" cgroup "/sys/fs/cgroup/${controllers#name=}"
done
# The kubelet would change these for the whole computer. It is shown plain files with the values that it wants.
for wanted in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
  kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
  file=$(mktemp /run/setting.XXXXXX)
  echo "${wanted#*=}" >"$file"
  mount --bind "$file" "/proc/sys/${wanted%=*}"
done
mount --make-rshared /

openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out certificate.pem -subj /CN=tests \
  -addext "subjectAltName=IP:127.0.0.1,IP:$API_ADDRESS"
store=http://127.0.0.1:2379
daemon etcd --data-dir=/run/etcd --listen-client-urls=$store --advertise-client-urls=$store
daemon containerd --config=containerd.toml
# Without kube-proxy, pods reach the API server only if it listens at its Service's own address and port.
daemon kube-apiserver --etcd-servers=$store --secure-port=443 --advertise-address="$NODE_ADDRESS" \
  --service-cluster-ip-range="$API_ADDRESS/24" --tls-cert-file=certificate.pem --tls-private-key-file=key.pem \
  --token-auth-file=tokens.csv --authorization-mode=RBAC --kubelet-preferred-address-types=InternalIP \
  --service-account-issuer=tests --service-account-key-file=key.pem --service-account-signing-key-file=key.pem
for image in ./*.tar; do retry ctr --namespace=k8s.io images import "$image"; done
retry kubectl get --raw /readyz
alone=(--kubeconfig="$KUBECONFIG" --leader-elect=false --secure-port=0)
daemon kube-controller-manager "${alone[@]}" --service-account-private-key-file=key.pem \
  --root-ca-file=certificate.pem --flex-volume-plugin-dir="$PWD/flex"
daemon kube-scheduler "${alone[@]}"
daemon coredns -conf=Corefile
daemon kubelet --config=kubelet.json --kubeconfig="$KUBECONFIG" --node-ip="$NODE_ADDRESS" --root-dir="$PWD/kubelet" \
  --cert-dir="$PWD/kubelet-certificates"
retry kubectl patch node machine --subresource=status --type=merge --patch-file=capacity.json
retry kubectl wait node/machine --for=condition=Ready --timeout=60s
retry kubectl wait node/machine '--for=jsonpath={.status.allocatable.nvidia\.com/gpu}' --timeout=60s
retry kubectl get serviceaccount default
echo ready >&3
read -r _ || :
