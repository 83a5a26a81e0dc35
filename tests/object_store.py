"""Serves a folder on loopback, as S3, Google Cloud Storage and the Hugging Face Hub would."""

import contextlib
import hashlib
import http.server
import json
import re
import threading
import urllib.parse


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        url = urllib.parse.urlsplit(self.path)
        path, query = urllib.parse.unquote(url.path), dict(urllib.parse.parse_qsl(url.query))
        if "private" in path:
            return self.send(403, b"")
        for pattern, answer in (
            (r"/api/datasets/lab/corpus/tree/main/?(.*)", self.hub_tree),
            (r"/api/datasets/lab/corpus/paths-info/main()", self.hub_paths),
            (r"/api/datasets/lab/corpus(.*)", lambda *_: self.json({"id": "lab/corpus"})),
            (r"/datasets/lab/corpus/resolve/main/(.*)", self.content),
            (r"/download/storage/v1/b/bucket/o/(.*)", self.content),
            (r"/storage/v1/b/bucket/o/?(.*)", self.gcs),
            (r"/storage/v1/b/bucket()", lambda *_: self.json({"name": "bucket"})),
            (r"/bucket/?()", self.s3_list),
            (r"/bucket/(.*)", self.content),
        ):
            if found := re.fullmatch(pattern, path):
                return answer(found[1], query)
        return self.send(404, b"")

    do_HEAD = do_POST = do_GET

    @property
    def files(self):
        root = self.server.root
        return {str(p.relative_to(root)): p.read_bytes() for p in root.rglob("*") if p.is_file()}

    def under(self, prefix, delimiter="/"):
        """The objects, and the folders."""
        rests = {name: name.removeprefix(prefix) for name in self.files if name.startswith(prefix)}
        deep = {name for name, rest in rests.items() if delimiter and delimiter in rest}
        return sorted(rests.keys() - deep), sorted({prefix + rests[n].split("/")[0] for n in deep})

    def version(self, name):
        return hashlib.sha1(self.files[name]).hexdigest()

    def content(self, name, _):
        if (data := self.files.get(name)) is None:
            return self.send(404, b"")
        headers = {"ETag": f'"{self.version(name)}"'}
        if not (span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return self.send(200, data, headers)
        part = data[int(span[1]) : int(span[2] or len(data)) + 1]
        headers["Content-Range"] = f"bytes {span[1]}-{int(span[1]) + len(part) - 1}/{len(data)}"
        return self.send(206, part, headers)

    def s3_list(self, _, query):
        names, folders = self.under(query.get("prefix", ""), query.get("delimiter"))
        rows = [f"<CommonPrefixes><Prefix>{name}/</Prefix></CommonPrefixes>" for name in folders]
        for name in names:
            facts = f'<Size>{len(self.files[name])}</Size><ETag>"{self.version(name)}"</ETag>'
            rows.append(f"<Contents><Key>{name}</Key>{facts}</Contents>")
        body = f"<KeyCount>{len(rows)}</KeyCount>{''.join(rows)}"
        self.send(200, f"<ListBucketResult>{body}</ListBucketResult>".encode())

    def gcs(self, name, query):
        def described(name):
            size, generation = str(len(self.files[name])), str(int(self.version(name)[:8], 16))
            return {"name": name, "bucket": "bucket", "size": size, "generation": generation}

        if name:
            return self.json(described(name)) if name in self.files else self.send(404, b"")
        names, folders = self.under(query.get("prefix", ""), query.get("delimiter"))
        return self.json(
            {"items": [*map(described, names)], "prefixes": [f"{f}/" for f in folders]}
        )

    def hub_entries(self, folder):
        names, folders = self.under(f"{folder}/".lstrip("/"))
        found = [{"type": "directory", "path": name, "oid": "0"} for name in folders]
        facts = ((name, len(self.files[name]), self.version(name)) for name in names)
        return found + [{"type": "file", "path": n, "size": s, "oid": v} for n, s, v in facts]

    def hub_tree(self, folder, _):
        if found := self.hub_entries(folder):
            return self.json(found)
        return self.send(404, b"", {"X-Error-Code": "EntryNotFound"})

    def hub_paths(self, *_):
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        [path] = urllib.parse.parse_qs(body)["paths"]
        self.json([e for e in self.hub_entries(path.rpartition("/")[0]) if e["path"] == path])

    def json(self, value):
        self.send(200, json.dumps(value).encode(), {"Content-Type": "application/json"})

    def send(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(root):
    """Gives the variables that point each client at it, and stop any search for credentials."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root, url = root, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield {
            **dict.fromkeys(("AWS_ENDPOINT_URL", "STORAGE_EMULATOR_HOST", "HF_ENDPOINT"), url),
            **{"FSSPEC_S3_ANON": "true", "AWS_EC2_METADATA_DISABLED": "true"},
            **{"FSSPEC_GS_TOKEN": "anon", "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false"},
            **{"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1"},
        }
        server.shutdown()
