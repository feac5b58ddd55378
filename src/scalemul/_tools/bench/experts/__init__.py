"""The expert suites of `scalemul bench`: the whole layer, and its ops one by one."""
