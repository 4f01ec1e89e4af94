"""Made-up output of dcgmi diag, nccl-tests and nvbandwidth, in the formats that their source prints."""

import json

PERSISTENCE = (29, "Persistence Mode: Persistence mode for GPU 0 is disabled. Enable it as root.")
REMAP = (80, "Page Retirement/Row Remap: GPU 1 had uncorrectable memory errors and row remapping failed.")
NO_LIBRARY = (22, "Cannot open library libcuda.so.1: 'no such file'")
NO_ECC = (55, "Skipping test memory because ECC is not enabled on GPU 1")
NO_ENGINE = "Error: Unable to connect to host engine. Host engine connection invalid/disconnected.\n"


def _categories(software, memory):
    """Each test's result on each GPU is a status, or a status and an error."""
    tests = [("Deployment", "software", software), ("Hardware", "memory", memory)]
    return [
        (category, name, [(each, None) if isinstance(each, str) else each for each in results])
        for category, name, results in tests
        if results
    ]


def diag_json(software=("Pass", "Pass"), memory=("Pass", "Pass"), version=4):
    def result(gpu, status, error):
        where = {2: {"gpu_ids": str(gpu)}, 3: {"gpu_id": str(gpu)}}
        entry = where.get(version, {"entity_group": "GPU", "entity_id": gpu}) | {"status": status}
        if error:
            entry["warnings"] = error[1] if version == 2 else [{"error_id": error[0], "warning": error[1]}]
        return entry

    categories = [
        {
            "category": category,
            "tests": [{"name": name, "results": [result(n, *r) for n, r in enumerate(rs)]}],
        }
        for category, name, rs in _categories(software, memory)
    ]
    key = "DCGM Diagnostic" if version == 4 else "DCGM GPU Diagnostic"
    return json.dumps({key: {"test_categories": categories}, "version": str(version)}, indent="\t") + "\n"


def diag_table(software=("Pass", "Pass"), memory=("Pass", "Pass"), version=4):
    rule = f"+{'-' * 27}+{'-' * 48}+"
    lines = ["Successfully ran diagnostic for group.", rule]

    def row(name, text):
        for at in range(0, len(text), 45):
            lines.append(f"| {'' if at else name:<25} | {text[at : at + 45]:<46} |")

    row("Diagnostic", "Result")
    lines += [rule.replace("-", "="), f"|{'-----  Metadata  ':-<27}+{'-' * 48}|"]
    row("DCGM Version", f"{version}.1.1")
    for category, name, results in _categories(software, memory):
        lines.append(f"+{f'-----  {category}  ':-<27}+{'-' * 48}+")
        statuses = [status for status, _ in results]
        if version == 4:
            row(name, min(statuses))
        elif len(set(statuses)) == 1:
            row(name, f"{statuses[0]} - All")
        for gpu, (status, error) in enumerate(results):
            if version == 4:
                row("", f"GPU{gpu}: {status}")
            elif len(set(statuses)) > 1:
                row("" if gpu else name, f"{status} - GPU: {gpu}")
            if error:
                row(f"Warning: GPU{gpu}" if version == 4 else "Warning", error[1])
    return "\n".join([*lines, rule, ""])


def nccl(bus=480.0, hosts=("n1", "n1"), wrong=0, size=2**30):
    ranks = [
        f"#  Rank {rank:2} Group  0 Pid   4242 on {host:>10} device {rank:2} [0008:01:00] NVIDIA GB200"
        for rank, host in enumerate(hosts)
    ]

    def row(size, bus):
        half = f"   4100.2  {bus or 900:6.2f}  {bus:6.2f}  {wrong:6}"
        return f"{size:12}  {size // 4:12}     float     sum      -1{half}{half}"

    lines = [
        f"# nThread 1 nGpus 1 minBytes 8 maxBytes {size} step: 2(factor) warmup iters: 1 iters: 20",
        *ranks,
        "#       size         count      type   redop    root     time   algbw   busbw  #wrong",
        row(8, 0.01 if bus else 0),
        row(size, bus),
        f"# Out of bounds values : {wrong} {'FAILED' if wrong else 'OK'}",
        f"# Avg bus bandwidth    : {bus / 2:g} ",
    ]
    return "\n".join([*lines, ""])


def nccl_json(bus=480.0, wrong=0):
    half = {"time": 4100.2, "alg_bw": bus, "bus_bw": bus, "nwrong": wrong}
    return json.dumps(
        {
            "version": 1,
            "start_time": "2026-03-14 09:30:00",
            "env": ["TOKEN=hunter2"],
            "config": {"devices": [{"hostname": "n1"}, {"hostname": "n2"}]},
            "results": [{"size": 2**30, "out_of_place": half, "in_place": half}],
            "out_of_bounds": {"count": wrong, "okay": not wrong},
            "average_bus_bandwidth": {"bandwidth": bus, "okay": "unchecked"},
        }
    )


def _cases(slow, gpus, host):
    def cell(row, column):
        return "N/A" if row == column else f"{90 if slow(row, column) else 800 + row:.2f}"

    pairs = [[cell(row, column) for column in range(gpus)] for row in range(gpus)]
    to_host = [[f"{each:.2f}" for each in host]]
    return [
        ("host_to_device_memcpy_ce", "memcpy CE CPU(row) -> GPU(column) bandwidth (GB/s)", to_host),
        ("host_device_latency_sm", "memory latency SM CPU(row) <-> GPU(column) (ns)", [["9.00", "700.00"]]),
        ("device_to_device_memcpy_read_ce", "memcpy CE GPU(row) -> GPU(column) bandwidth (GB/s)", pairs),
    ]


def nvbandwidth(slow=lambda row, column: False, gpus=4, host=(200, 201, 199, 200)):
    lines = ["nvbandwidth Version: v0.8", "Waived: "]
    for name, description, matrix in _cases(slow, gpus, host):
        lines += [f"Running {name}.", description, "  " + "".join(f"{n:10}" for n in range(len(matrix[0])))]
        lines += [f"{n:2}" + "".join(f"{cell:>10}" for cell in row) for n, row in enumerate(matrix)]
        lines += ["", f"SUM {name} 9600.00", ""]
    return "\n".join(lines)


def nvbandwidth_json(slow=lambda row, column: False, gpus=4, host=(200, 201, 199, 200)):
    cases = [
        {"bandwidth_description": description, "bandwidth_matrix": matrix, "name": name, "status": "Passed"}
        for name, description, matrix in _cases(slow, gpus, host)
    ]
    return json.dumps({"nvbandwidth": {"testcases": cases, "version": "v0.8"}}, indent="\t") + "\n"
