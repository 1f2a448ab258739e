"""One task of the benchmark."""

import sys

from .errors import Refusal
from .flags import parse_flags


def main() -> None:
    try:
        flags = parse_flags(sys.argv[1:])
        # TensorFlow is imported only now, so that a wrong flag is reported at once.
        if flags.job_name == "ps":
            from .parameter_servers import serve

            serve(flags)
        else:
            from .worker import work

            work(flags)
    except Refusal as error:
        sys.exit(f"FATAL {error.label}: {' '.join(str(error).split())}")  # The launcher quotes one line.


if __name__ == "__main__":
    main()
