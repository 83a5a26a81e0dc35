"""Enough of wandb's server, on the loopback interface, for its real client to talk to."""

import contextlib
import gzip
import http.server
import json
import re
import threading

import yaml


class Server(http.server.ThreadingHTTPServer):
    def __init__(self, trials=()):
        super().__init__(("127.0.0.1", 0), Handler)
        self.trials = list(trials)
        """What an agent is given, as (run id, values)."""
        self.sweep, self.runs, self.rows, self.operations = None, {}, {}, []
        self.is_down = False
        self.environment = {
            "WANDB_BASE_URL": f"http://127.0.0.1:{self.server_port}",
            "WANDB_API_KEY": "0" * 40,
            "WANDB_ENTITY": "lab",
            "WANDB_MODE": "online",
        }

    def answer(self, operation, given):
        self.operations.append(operation)
        project = {"id": "p", "name": "moe-transformer", "entity": {"id": "e", "name": "lab"}}
        if operation == "UpsertSweep":
            self.sweep = yaml.safe_load(given["config"])
            return {
                "upsertSweep": {
                    "sweep": {"name": "s", "project": project},
                    "configValidationWarnings": [],
                }
            }
        if operation == "SweepWithRuns":
            sweep = {"id": "s", "name": "s", "config": yaml.dump(self.sweep), "runs": {"edges": []}}
            return {"project": {"sweep": sweep}}
        if operation == "CreateAgent":
            return {"createAgent": {"agent": {"id": "a"}}}
        if operation == "Heartbeat":
            commands = []
            if self.trials:
                name, values = self.trials.pop(0)
                args = {key: {"value": value} for key, value in values.items()}
                commands = [{"type": "run", "run_id": name, "program": "", "args": args}]
            return {"agentHeartbeat": {"agent": {"id": "a"}, "commands": json.dumps(commands)}}
        if operation == "UpsertBucket":
            name = given.get("name") or given["id"]
            self.runs.setdefault(name, {}).update({k: v for k, v in given.items() if v})
            bucket = {"id": name, "name": name, "displayName": name, "project": project}
            return {"upsertBucket": {"bucket": bucket, "inserted": True}}
        if operation == "RunResumeStatus":
            rows = self.rows.get(given["name"])
            bucket = rows and {
                "id": given["name"],
                "name": given["name"],
                "historyLineCount": len(rows),
                "eventsLineCount": 0,
                "logLineCount": 0,
                "historyTail": json.dumps([json.dumps(rows[-1])]),
                "eventsTail": "[]",
                "summaryMetrics": "{}",
                "config": "{}",
                "wandbConfig": '{"t": 1}',
            }
            return {"model": project | {"bucket": bucket}}
        if operation == "CreateRunFiles":
            return {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": []}}
        return {"viewer": {"id": "u", "entity": "lab", "username": "u", "teams": {"edges": []}}}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.server.is_down:
            return self.send_error(403)
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        reply = {}
        if self.path.endswith("/file_stream"):
            lines = (json.loads(body).get("files") or {}).get("wandb-history.jsonl", {})
            rows = self.server.rows.setdefault(self.path.split("/")[-2], [])
            rows += map(json.loads, lines.get("content", ()))
        elif self.path == "/graphql":
            request = json.loads(body)
            operation = re.search(r"(?:query|mutation) (\w+)", request["query"])[1]
            reply = {"data": self.server.answer(operation, request.get("variables") or {})}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving(trials=()):
    with Server(trials) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
