"""Reading offline W&B runs, and as much of a W&B server as its real client and agent need."""

import gzip
import json
import struct
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

BLOCK_BYTES, HEADER_BYTES = 32768, 7


def offline_runs(folder):
    return [_read(path) for path in sorted(folder.glob("wandb/offline-run-*/*.wandb"))]


def _read(path):
    def values(items):
        return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}

    records = defaultdict(list)
    for record in _records(path.read_bytes()):
        kind = record.WhichOneof("record_type")
        records[kind].append(getattr(record, kind))
    (run,) = records["run"]
    return SimpleNamespace(
        path=path,
        id=run.run_id,
        sweep=run.sweep_id,
        group=run.run_group,
        config=values(run.config.update)
        | values(item for change in records["config"] for item in change.update),
        history=[values(row.item) for row in records["history"]],
        summary=values(item for change in records["summary"] for item in change.update),
        axes={metric.glob_name: metric.step_metric for metric in records["metric"]},
        exit_code=records["exit"][0].exit_code,
    )


def _records(data):
    """A .wandb file is a LevelDB log of protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    at, pieces = HEADER_BYTES, b""
    while at + HEADER_BYTES <= len(data):
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pieces += data[at + HEADER_BYTES : at + HEADER_BYTES + length]
        at += HEADER_BYTES + length
        if -at % BLOCK_BYTES < HEADER_BYTES:
            at += -at % BLOCK_BYTES
        if kind in (1, 4):  # a whole record, or the last piece of one
            yield Record.FromString(pieces)
            pieces = b""


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.history, self.exit_codes, self.preempted = defaultdict(list), defaultdict(list), set()
        self.sweep, self.trials = "", []
        #: "works", "hangs" or "refuses"
        self.mood = "works"
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client that was killed leaves a broken connection."""

    def stream(self, run, body):
        self.history[run] += map(
            json.loads, body.get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
        )
        if body.get("preempting"):
            self.preempted.add(run)
        if body.get("complete"):
            self.exit_codes[run].append(body["exitcode"])
        return {}

    def answer(self, query, variables):
        name = variables.get("name")
        if "upsertBucket" in query:
            project = {"name": "dist-msml", "entity": {"name": "team"}}
            return {"upsertBucket": {"bucket": {"id": name, "name": name, "project": project}}}
        if "RunResumeStatus" in query:
            return {"model": {"bucket": self._resume_status(name) if self.history.get(name) else None}}
        if "createRunFiles" in query:
            return {"createRunFiles": {"runID": "run", "uploadHeaders": [], "files": []}}
        if "SweepWithRuns" in query:
            return {"project": {"sweep": {"config": self.sweep, "runs": {"edges": []}}}}
        if "createAgent" in query:
            return {"createAgent": {"agent": {"id": "agent"}}}
        if "agentHeartbeat" in query:
            idle = not json.loads(variables["runState"])
            commands = [self.trials.pop(0) if self.trials else {"type": "exit"}] if idle else []
            return {"agentHeartbeat": {"commands": json.dumps(commands)}}
        if "viewer" in query:
            return {"viewer": {"id": "user", "entity": "team", "username": "user", "teams": {"edges": []}}}
        return {}

    def _resume_status(self, name):
        rows = self.history[name]
        return {
            "id": name,
            "name": name,
            "config": "{}",
            "summaryMetrics": "{}",
            "historyLineCount": len(rows),
            "historyTail": json.dumps([json.dumps(rows[-1])]),
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "logLineCount": 0,
            "wandbConfig": '{"t": 1}',
        }


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        body = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body)
        if self.server.mood == "hangs":
            self.server.closing.wait()
        if self.server.mood != "works":
            return self.send_error(401)
        if self.path.endswith("/file_stream"):
            reply = self.server.stream(self.path.split("/")[-2], body)
        else:
            reply = {"data": self.server.answer(body["query"], body.get("variables") or {})}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass
