def missing_for(x): return None
