"""The hub: one process for each job and host, which merges the counts and serves the endpoint.

Each watched process gives it the memory that holds its counts, once. So a scrape costs the program
nothing, and a process that is killed loses none.
"""
