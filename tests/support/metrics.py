from prometheus_client.parser import text_string_to_metric_families


def metric(corral, name):
    """The sum of its series."""
    families = text_string_to_metric_families(corral.request("GET", "/metrics").text)
    return sum(sample.value for family in families for sample in family.samples if sample.name == name)
