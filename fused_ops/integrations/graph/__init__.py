"""The torch.compile backends, which find the row operators in the graph that Dynamo captures."""
