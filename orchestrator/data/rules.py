"""Switches for how data is read and encoded, which are not the user's to set."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rules:
    """How data is read. Trained members fit only the rules that their data was read by."""

    # Read the names in a zip as `data.encoding` or UTF-8. Off: as cp437.
    utf8_zip_names: bool = True
    # Leave out categories and columns that reveal single rows, and round stored medians.
    # Off: a rare category keeps its feature, and only its name is hidden.
    drop_rare_values: bool = True
    # Use time zones, find the century of two-digit years, and clamp dates after training's last.
    # Off: zones are ignored, and two digits stand for a year from 1969 to 2068.
    interpret_dates: bool = True
    # Ask about targets such as -999 or NA, take a formula's error for no class, and keep rows that
    # have a target but no input. Off: -999 is a value, and rows with NA or no input are skipped.
    examine_targets: bool = True
    # Train on extreme targets, and choose a scale that bears them. Off: the scale is linear, and a
    # table's few extreme training rows are skipped unless `data.keep_outliers` is set.
    robust_targets: bool = True
    # Read later files by the training table's decimal mark and units, and match their categories in
    # any spelling. Off: each file is read on its own.
    remember_spellings: bool = True
    # Stream large data. Off: only images that do not fit in memory are, and they get the splits
    # and the digests that they would have there.
    stream_by_size: bool = True


USUAL_RULES = Rules()
