#!/usr/bin/env bash
# The CPU kernels under AddressSanitizer and UBSan: the best build that this machine runs, or ISA.
# shellcheck source=lanes/kernels/common.sh
source "$(dirname "$0")/kernels/common.sh"

cp "$sources"/_*.so "$package" # to ask what the machine runs
isa=${ISA:-$("$python" -c "import manyrail_kernels_cpu as k; print(k.usable_isas()[0])")}
build "$isa" -O1 -g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all

# Python was built without them, so the runtime must be loaded first; and Python leaks on purpose.
runtime="$("$compiler" -print-file-name=libasan.so) $("$compiler" -print-file-name=libstdc++.so)"
launcher=(env LD_PRELOAD="$runtime" ASAN_OPTIONS=detect_leaks=0:redzone=128
    UBSAN_OPTIONS=print_stacktrace=1 "$python" -m lanes.kernels.guarded)
check "cpu-$isa-sanitized" "$isa" "$@"
