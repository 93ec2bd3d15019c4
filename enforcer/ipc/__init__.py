"""What other processes say to `serve`, and the clients that say it.

`serve` has two sockets. On the first, a program asks with a `Client`, and a run attaches and then speaks over a `Link`.
The second is the *admin API*, for operators and approvers. No sandbox has either.
"""
