// Posts files with Node's fetch. tests/api/test_foreign_http.py explains the arguments.
import { readFileSync, writeFileSync } from "node:fs";

for (const args = process.argv.slice(2); args.length; ) {
  const [url, type, framing, file] = args.splice(0, 4);
  const bytes = readFileSync(file);
  const body = framing === "chunked" ? new Blob([bytes]).stream() : bytes;
  const headers = { "Content-Type": type };
  const response = await fetch(url, { method: "POST", headers, body, duplex: "half" });
  writeFileSync(`${file}.reply`, Buffer.from(await response.arrayBuffer()));
  console.log(String(response.status));
}
