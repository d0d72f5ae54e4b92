"""What every layer uses: checks on users' values, text files, progress bars."""
