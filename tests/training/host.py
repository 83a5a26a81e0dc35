"""One process of a test's cluster: python host.py ROWS_FILE SIGNAL AT_ROW AFTER_PATH COMMANDS.

It runs each `moe` command, notes the training rows that it loads, and on reaching AT_ROW sends
itself SIGNAL, as soon as AFTER_PATH exists.
"""

import json
import os
import sys
import time
from pathlib import Path

from moe_transformer import UserError, cli
from moe_transformer.data.order import ShuffledRows

rows_file, number, at_row, after, commands = sys.argv[1:]
shuffled_rows = ShuffledRows.rows


def noted_rows(order, examples, *rest):
    with Path(rows_file).open("a") as file:
        print(*examples, file=file)
    if int(at_row) in examples:
        while not Path(after).exists():
            time.sleep(0.01)
        os.kill(os.getpid(), int(number))
    return shuffled_rows(order, examples, *rest)


ShuffledRows.rows = noted_rows
*earlier, last = json.loads(commands)
for command in earlier:  # `main` would leave the cluster, and each start costs seconds.
    try:
        cli._app(command, standalone_mode=False)
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
cli.main(last)
