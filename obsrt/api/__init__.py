"""The session, which joins the agent to the hub; launching; guards and marks."""
