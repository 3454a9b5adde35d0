"""What the commands' output shares: findings, reports, numbers and charts."""
