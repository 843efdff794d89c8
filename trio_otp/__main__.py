"""`python -m trio_otp` is the `trio-otp` command."""

from ._cli import main

if __name__ == "__main__":
    main()
