import os

collect_ignore = [] if "SIMULATED_CHIP" in os.environ else ["simulated"]  # run.sh sets up what those tests need
