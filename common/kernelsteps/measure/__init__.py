"""Judge a result, time rivals and store what was measured."""
