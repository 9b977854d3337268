from enginesmith.records import Report
def render(report: Report) -> str:
    return ""
