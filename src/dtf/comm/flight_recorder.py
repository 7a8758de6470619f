"""Reading torch's flight recorder, which lists the last collectives of this process."""

import math
import pickle

from dtf.comm import compat


def read(backend: str) -> tuple[bytes, str]:
    """The record as `torchfrtrace` reads it, and the oldest collective that has not ended, or ""."""
    record = compat.dump_flight_recorder(backend)
    contents = pickle.loads(record)
    for entry in contents.get("entries", ()):
        if entry["state"] != "completed" and not entry["retired"]:
            number = entry["p2p_seq_id" if entry["is_p2p"] else "collective_seq_id"]
            values = sum(math.prod(shape) for shape in entry["input_sizes"])
            group = entry["process_group"][0]
            return record, f"{entry['profiling_name']} number {number} of process group {group}, on {values:,} values"
    return record, ""
