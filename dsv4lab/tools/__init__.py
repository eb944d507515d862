"""Instruments that take files and give an answer. None of them knows of a run or a lab."""
