"""What every part needs: files, processes, privacy and language. None of it knows of a run."""
