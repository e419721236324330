"""Records as Arrow tables, for Parquet and Ray. Importing this package imports pyarrow."""

from importlib.util import find_spec

from tensorferry.errors import missing_extra

if not find_spec("pyarrow"):
    raise missing_extra("Arrow and Parquet", "pyarrow", "parquet")
