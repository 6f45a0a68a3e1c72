#!/bin/sh
# Benchmarks dio beside nginx, smg and vllm-router, each on its defaults and on a fresh simulated
# fleet, with every listener on loopback. Needs nginx, and python3 with venv.
#
#   cargo build --release && tests/peers/compare.sh [ARGUMENTS OF dio bench]
#
# PEERS names the rivals, from: round-robin least-conn smg vllm-router. The default is all.
# For crowds of agents there are by-session, smg-balanced and vllm-scheduler, which are set up as
# docs/benchmarks.md says.
# With --speed, dio's max_hold and queue_timeout and vllm-router's timers run that much faster too.
# PEERS may also name three-gateways or three-alone: three of dio behind nginx, with Valkey or without.
# tests/cluster/run.sh installs that.
set -eu

cache=${DIO_TEST_CACHE:-$HOME/.cache/dio-tests}
venv=$cache/peers
PATH=$PATH:/usr/sbin

# `dio bench` sets PORT, BACKENDS and SCRATCH for the commands that it runs.
start_nginx() {
    servers=
    for url in $BACKENDS; do servers="$servers server ${url#http://};"; done
    # Beyond the defaults, only what any LLM upstream needs: streaming, and room for long prompts.
    cat >"$SCRATCH/nginx.conf" <<CONF
daemon off;
master_process off;
pid $SCRATCH/nginx.pid;
events { worker_connections 8192; }
http {
    access_log off;
    client_body_temp_path $SCRATCH/body;
    proxy_temp_path $SCRATCH/proxy;
    fastcgi_temp_path $SCRATCH/fastcgi;
    uwsgi_temp_path $SCRATCH/uwsgi;
    scgi_temp_path $SCRATCH/scgi;
    upstream engines { $1 $servers }
    server {
        listen 127.0.0.1:$PORT;
        client_max_body_size 64m;
        location / {
            proxy_pass http://engines;
            proxy_http_version 1.1;
            proxy_buffering off;
            proxy_read_timeout 900s;
        }
    }
}
CONF
    exec nginx -e stderr -c "$SCRATCH/nginx.conf"
}

start_router() {
    # Like PORT, below the range from which the kernel gives ports to other sockets.
    metrics=$((26000 + PORT % 6000))
    cd "$SCRATCH"
    # shellcheck disable=SC2086 # BACKENDS is a list of words.
    exec "$@" --host 127.0.0.1 --port "$PORT" \
        --prometheus-host 127.0.0.1 --prometheus-port "$metrics" --worker-urls $BACKENDS
}

# Its cost models are the engine's true constants, and its timeouts run as fast as the engine.
start_scheduler() {
    config=$(python3 "$(dirname "$COMPARE")/scheduler.py")
    start_router "$venv/bin/vllm-router" --enable-program-scheduling \
        --program-scheduling-config-json "$config"
}

start_gateways() {
    engines=
    for url in $BACKENDS; do engines="$engines -b $url"; done
    BACKENDS=
    for name in a b c; do
        # shellcheck disable=SC2086 # engines is a list of words.
        "$BINARY" serve --listen "unix:$SCRATCH/$name.sock" --admin-listen off --access-log off \
            --runtime-dir "$SCRATCH/$name" $engines "$@" &
        BACKENDS="$BACKENDS unix:$SCRATCH/$name.sock"
    done
    sleep 3
    start_nginx ''
}

start_store() {
    store=$((26000 + PORT % 6000))
    "$cache/cluster/bin/valkey-server" --bind 127.0.0.1 --port "$store" --save '' &
    # Gateways go on without a store, and would be measured as if they had one.
    sleep 1
    "$cache/cluster/bin/valkey-cli" -p "$store" ping
}

case ${1:-} in
start-three-alone) start_gateways ;;
start-three-gateways)
    start_store
    start_gateways --cluster-url "redis://127.0.0.1:$store"
    ;;
start-round-robin) start_nginx '' ;;
start-least-conn) start_nginx 'least_conn;' ;;
start-by-session) start_nginx "hash \$http_x_claude_code_session_id consistent;" ;;
start-smg-balanced) start_router "$venv/bin/smg" launch --balance-abs-threshold 6 ;;
start-vllm-scheduler) start_scheduler ;;
start-smg) start_router "$venv/bin/smg" launch ;;
start-vllm-router) start_router "$venv/bin/vllm-router" ;;
esac

if ! command -v nginx >/dev/null; then
    echo "nginx is not installed" >&2
    exit 1
fi
if [ ! -x "$venv/bin/smg" ] || [ ! -x "$venv/bin/vllm-router" ]; then
    python3 -m venv "$venv"
    "$venv/bin/pip" install --quiet smg==1.13.0 vllm-router==0.1.17
fi

here=$(cd "$(dirname "$0")" && pwd)
export COMPARE="$here/compare.sh" BINARY="${BINARY:-$here/../../target/release/dio}"
for peer in ${PEERS:-round-robin least-conn smg vllm-router}; do
    case $peer in
    round-robin) name='nginx round-robin' ;;
    least-conn) name='nginx least_conn' ;;
    by-session) name='nginx by session' ;;
    smg | smg-balanced | vllm-router | vllm-scheduler | three-*) name=$peer ;;
    *)
        echo "PEERS names $peer, which is unknown" >&2
        exit 1
        ;;
    esac
    set -- "$@" --exec "$name=\"\$COMPARE\" start-$peer"
done
exec "$BINARY" bench --router phased "$@"
