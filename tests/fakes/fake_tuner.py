"""Behaves like AITER's tuner: it takes shapes in order, and writes its table after each.

scripts/check_aiter.py runs the same calls against the real one. FAKE_TUNER names a fault.
"""

import argparse
import csv
import os
import sys
import time
from pathlib import Path

parser = argparse.ArgumentParser()
for name in ("-i", "-o", "--errRatio", "--mp", "--batch", "--timeout"):
    parser.add_argument(name, required=True)
parser.add_argument("--libtype", choices=["ck", "cktile", "asm", "all", "both"], required=True)
parser.add_argument("--preshuffle", action="store_true")
args, fault = parser.parse_args(), os.environ.get("FAKE_TUNER", "")
with Path(os.environ["FAKE_TRIGGER"]).with_name("tuned").open("a") as asked:
    print(*Path(args.i).read_text().split()[1:], file=asked)
(lock := Path(os.environ["AITER_JIT_DIR"], "build", "lock_module")).parent.mkdir(
    parents=True, exist_ok=True
)
lock.touch(exist_ok=False)  # it is left behind, as by a build that was stopped
print("[aiter] start build [module_tune] under /x")
time.sleep(float(os.environ.get("FAKE_BUILD_S", 0)))
print("[aiter] finish build [module_tune], cost 1.0s")
libtype = "asm" if args.libtype == "all" else "ck"
table = "gfx,cu_num,M,N,K,libtype,kernelId,splitK,us,kernelName,tflops,bw,errRatio\n"
for index, row in enumerate(csv.DictReader(Path(args.i).read_text().splitlines())):
    if index == 1 and fault == "slow":
        time.sleep(3600)
    if row["N"] == os.environ.get("FAKE_HUNG_N"):  # until the watchdog gives it up
        time.sleep(int(args.timeout))
        continue
    if index == 1 and fault == "crash":
        sys.exit("RuntimeError: HIP error: invalid device function")
    if row["N"] != "13":  # no kernel takes this one
        units, error = 80 if fault == "other_gpu" else 304, 0.5 if row["N"] == "17" else 0.0
        name = "a8w8_blockscale_bpreshuffle_k" if args.preshuffle else "a8w8_blockscale_k"
        shape = f"{row['M']},{row['N']},{row['K']}"
        table += f"gfx942,{units},{shape},{libtype},8,0,9.5,{name},1,1,{error}\n"
        Path(args.o).write_text(table)
    print(f"[aiter] processed {index + 1} batches of some")
print("Tuning Finished.")
