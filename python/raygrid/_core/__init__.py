"""Library loading, argument checks, row maps and threads, which every operator shares."""
