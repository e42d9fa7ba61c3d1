import sys

# With PYTHONDONTWRITEBYTECODE set, each of pytest's workers would rewrite and compile every test
# module in every run.
sys.dont_write_bytecode = False
