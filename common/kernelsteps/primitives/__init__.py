"""What every operator and format is built from: argument checks, copies, rungs, and tracing."""
