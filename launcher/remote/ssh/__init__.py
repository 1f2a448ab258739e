"""SSH to a node: the user's ssh_config and keys, host key checks, connections and the Shell on top of them."""
