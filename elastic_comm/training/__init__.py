"""Steps, their commit, and the transfer of state to joiners."""
