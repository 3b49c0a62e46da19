import sys

from relay.cli import main
from relay.errors import RelayError
from relay.shadowing import refuse_another_pool

if __name__ == "__main__":
    try:
        refuse_another_pool()
    except RelayError as error:
        sys.exit(f"Error: {error}")
    main(prog_name="relay")
