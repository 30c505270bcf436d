"""Reads a history's entire content, with the commands that need no server."""

import hashlib

from support.programs import parse_json_lines, run_tem


def read_history(state_directory):
    """Returns the incidents, firings and recordings. A capture is represented by its SHA-256."""

    def query_json(command, *arguments):
        return parse_json_lines(
            run_tem(command, "--json", "--state", state_directory, *arguments).stdout
        )

    def read_recording(incident):
        path = state_directory.with_suffix(".pcapng")
        run_tem("packets", "--state", state_directory, incident, "-w", path)
        [report] = query_json("show", incident)
        return {"shown": report, "capture": hashlib.sha256(path.read_bytes()).hexdigest()}

    recorded_rows = query_json("sql", "SELECT DISTINCT incident FROM vectors ORDER BY 1")
    return {
        "incidents": query_json("history", "--limit", 1_000_000),
        "firings": query_json("history", "--firings", "--limit", 1_000_000),
        "recordings": [read_recording(row["incident"]) for row in recorded_rows],
    }
