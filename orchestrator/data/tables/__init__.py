"""Read tables from CSV, Parquet and xlsx files."""
