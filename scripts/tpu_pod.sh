#!/usr/bin/env bash
# Keeps a run going on a Spot TPU slice until it has finished, then deletes the slice.
# Run it from the checkout, on a machine that stays up. The arguments are those of main.py:
#
#   ZONE=us-east5-a TYPE=v6e-32 RUNTIME=v2-alpha-tpuv6e scripts/tpu_pod.sh \
#       --config=configs/cait_s24.py --config.data.data_dir=gs://BUCKET/tfds --workdir=gs://BUCKET/s24
set -uo pipefail
: "${ZONE:?}" "${TYPE:?}" "${RUNTIME:?}" "${NAME:=cait}" "${PAUSE:=30}"

if [[ " $*" != *" --workdir=gs://"* ]]; then
    echo "Give --workdir=gs://BUCKET/NAME: a slice's own disks vanish with it." >&2
    exit 1
fi

queued() { gcloud compute tpus queued-resources "$1" "$NAME" --zone="$ZONE" --quiet "${@:2}"; }
on_all_hosts() {
    gcloud compute tpus tpu-vm ssh "$NAME" --zone="$ZONE" --quiet --worker=all --command="$1"
}

# One snapshot of the tracked files serves every relaunch, whatever happens to the checkout.
scratch=$(mktemp -d) && trap 'rm -rf "$scratch"' EXIT
git ls-files -z | tar --null -T - -czf "$scratch/cait.tar.gz" || exit 1

install() {
    gcloud compute tpus tpu-vm scp "$scratch/cait.tar.gz" "$NAME:" --zone="$ZONE" --worker=all &&
        on_all_hosts 'mkdir -p cait && cd cait && tar -xzf ../cait.tar.gz &&
            python3 -m pip install --quiet --user uv &&
            python3 -m uv venv --allow-existing --python 3.12 &&
            python3 -m uv pip install --quiet --constraint requirements.txt ".[tpu]"'
}

failures=0  # Of the slice in hand. A run that keeps failing on a sound slice needs a person.
while ((failures < 3)); do
    case $(queued describe --format='value(state.state)' 2>/dev/null) in
    "")
        failures=0
        queued create --node-id="$NAME" --accelerator-type="$TYPE" --runtime-version="$RUNTIME" \
            --spot || exit 1
        ;;
    SUSPENDED | FAILED) queued delete --force ;;
    ACTIVE)
        if install && on_all_hosts "pkill -x cait; cd cait && .venv/bin/cait $(printf '%q ' "$@")"; then
            queued delete --force
            exit
        fi
        failures=$((failures + 1))
        ;;
    esac
    sleep "$PAUSE"
done
echo "The run failed three times on one slice. The slice $NAME is still up, and billed." >&2
exit 1
