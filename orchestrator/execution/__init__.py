"""The work of a run or a search, the interface of the engines that do it, and the local engine."""
