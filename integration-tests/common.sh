# What the tests of the built binary share: a directory, a server in it, and assertions.

binary=$(realpath "${1:?usage: $0 PATH_TO_CHUNKSERVER}")
root=$(realpath "$(dirname "$0")/..")
python=${PYTHON:-python3}
work=$(mktemp -d)
server=
# The server refuses keys and tokens that all users may read.
umask 077

clean_up() {
    local status=$?
    [[ -z $server ]] || kill -KILL "$server" 2>/dev/null || true
    ((status == 0)) || tail -n 20 "$work/log" >&2 || true
    rm -rf "$work"
}
trap clean_up EXIT

fail() {
    echo "${0##*/}: $*" >&2
    exit 1
}

# expect TEXT COMMAND...: the command succeeds and prints TEXT.
expect() {
    local output
    output=$("${@:2}" 2>&1) || fail "$2 failed: $output"
    [[ $output == *"$1"* ]] || fail "$2 did not print '$1': $output"
}

# refused TEXT COMMAND...: the command fails and prints TEXT.
refused() {
    local output
    ! output=$("${@:2}" 2>&1) || fail "$2 was not refused: $output"
    [[ $output == *"$1"* ]] || fail "$2 did not print '$1': $output"
}

# Sets $server, $address and $metrics, and $s3 if the flags turn that on.
start() {
    : >"$work/out"
    "$binary" serve --listen 127.0.0.1:0 --metrics-listen 127.0.0.1:0 "$@" "$work"/drive-* \
        >"$work/out" 2>"$work/log" &
    server=$!
    for _ in {1..600}; do
        metrics=$(sed -n 's/^metrics on //p' "$work/out")
        address=$(sed -n 's|^listening on .*://||p' "$work/out")
        s3=$(sed -n 's/^s3 on //p' "$work/out")
        [[ -z $metrics ]] || return 0
        kill -0 "$server" || break
        sleep 0.1
    done
    fail "the server did not start"
}

stop() {
    kill -TERM "$server"
    wait "$server"
    server=
}

# page_block PAGE HEADING [NUMBER]: prints the first shell block under that heading, or the one with that number.
page_block() {
    awk -v heading="### $2" -v wanted="${3:-1}" '
        inside && /^```/ { inside = 0; next }
        inside { if (is_wanted) print; next }
        /^#/ { found = $0 == heading }
        /^```sh/ { inside = 1; is_wanted = found && ++number == wanted }' "$root/docs/$1" | grep '' ||
        fail "docs/$1 has no commands under '$2'"
}

# As in docs/access.md.
make_credentials() {
    local new=(openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 365)
    local leaf=(-CA ca.crt -CAkey ca.key -addext "basicConstraints=CA:FALSE")
    "${new[@]}" -subj /CN=storage-ca -keyout ca.key -out ca.crt
    "${new[@]}" "${leaf[@]}" -subj /CN=server -keyout server.key -out server.crt \
        -addext subjectAltName=DNS:localhost,IP:127.0.0.1
    "${new[@]}" "${leaf[@]}" -subj /CN=client -keyout client.key -out client.crt
    openssl rand -hex 32 >read.tokens
}
