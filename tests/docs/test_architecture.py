"""The architecture page's new kind of table. It runs apart, since it registers itself."""

import re
import subprocess
import sys
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "architecture.md"
USE = """
import asyncio
from paramserver.app.engine import Engine
from paramserver.app.engine.calls import Call, parse_call
from paramserver.app.engine.catalog import Create
from paramserver.app.settings import Settings

async def main():
    engine = Engine(Settings())
    engine.ready = True
    create = Create.parse({"config": {"name": "visits", "kind": "counter"}})
    await engine.execute([Call("visits", create)])
    calls = [parse_call("visits", "add", {"amount": amount}) for amount in (2, 3)]
    print([result["total"] for result in (await engine.execute(calls)).results])
    print(engine.catalog["visits"].is_here)

asyncio.run(main())
"""


def test_the_example_kind_of_table_works():
    (example,) = re.findall(r"```python notest\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)
    program = f"__package__ = 'paramserver.app.tables'\n{example}{USE}"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["[2, 5]", "True"], done.stderr
