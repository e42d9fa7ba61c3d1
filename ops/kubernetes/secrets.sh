#!/bin/sh
# secrets.sh FOLDER: make the keys and certificates there, with a kustomization of their Secrets.
# It keeps what exists, so run it again after a rotation. It needs capneg and OpenSSL 3.
# To use your own certificates, first put them in FOLDER/tls: ca.crt, nats.crt, nats.key and so on.
set -eu
umask 077
mkdir -p "${1:?name a folder, outside version control}/tls"
cd "$1"

# certificate NAME FLAGS...
certificate() {
    name=$1
    shift
    if [ -e "tls/$name.crt" ]; then return; fi
    openssl req -config /dev/null -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc \
        -days 3650 -subj "/CN=capneg $name" -keyout "tls/$name.key" -out "tls/$name.crt" "$@"
}

certificate ca -addext basicConstraints=critical,CA:TRUE -addext keyUsage=critical,keyCertSign
for server in nats redis join dashboard; do
    # localhost is for `kubectl port-forward`.
    certificate $server -CA tls/ca.crt -CAkey tls/ca.key -addext extendedKeyUsage=serverAuth \
        -addext "subjectAltName=DNS:$server.capneg.svc,DNS:localhost"
done

capneg setup --dir keys --secrets secrets --tls-ca tls/ca.crt \
    --nats-url tls://nats.capneg.svc:4222 --resolver-dir /var/lib/nats/accounts \
    --redis-url 'rediss://redis.capneg.svc:6379?ssl_ca_certs=/etc/capneg/ca/ca.crt'

cat >kustomization.yaml <<'END'
namespace: capneg
generatorOptions: {disableNameSuffixHash: true}
configMapGenerator:
  - {name: capneg-ca, files: [tls/ca.crt]}
secretGenerator:
  - {name: nats, files: [secrets/nats/accounts.conf]}
  - {name: redis, files: [secrets/redis/redis.conf, secrets/redis/password]}
  - {name: worker, files: [secrets/worker/worker.creds]}
  - {name: archiver, files: [secrets/archiver/archiver.creds]}
  - {name: controller, files: [secrets/controller/controller.creds]}
  - {name: dashboard, files: [secrets/dashboard/operator.creds, secrets/dashboard/token]}
END
for server in nats redis join dashboard; do
    files="tls.crt=tls/$server.crt, tls.key=tls/$server.key"
    echo "  - {name: $server-tls, type: kubernetes.io/tls, files: [$files]}" >>kustomization.yaml
done
